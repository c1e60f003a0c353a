"""Object detection: each image has any number of objects, each with a box and a class."""
