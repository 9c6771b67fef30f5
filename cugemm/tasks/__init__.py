"""What surrounds the network: pictures, datasets, post-processing, metrics, drawing."""
