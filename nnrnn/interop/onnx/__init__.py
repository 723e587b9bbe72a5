"""Writing a model as an ONNX graph, and reading the recurrent nodes of one."""
