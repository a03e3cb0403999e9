"""The data of the tasks to retain: its sources, its batches, and the loss on its held-out part."""
