# With --from_pretrained, continue training a sentence-level model on documents.
documents: true
num_train_epochs: 1
learning_rate: 3e-4
per_device_train_batch_size: 1
