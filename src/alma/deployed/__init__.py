"""Models as they are shipped: ONNX, Keras and TFLite files, and fitted detectors."""
