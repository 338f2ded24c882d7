"""One toolbox for reading, building and editing ONNX."""
