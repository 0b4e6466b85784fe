"""Every way to fit a `NeuralNetwork`."""
