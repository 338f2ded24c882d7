"""TensorFlow graphs that come with no layer configs."""
