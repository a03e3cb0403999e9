# EWC as in Iwamoto et al. (2023). One trial of their grid, which also has the other
# label sets, learning rates of 1e-4 and 1e-6, and 70 and 100 epochs. They give no batch size or
# schedule, so those follow RE-DMP, on which they build.
model: google-bert/bert-base-cased
train: universal-dependencies/universal_dependencies:en_ewt
eval: universal-dependencies/universal_dependencies:en_ewt
paper_filter: true
task: [deprel]

retention: ewc
replay: Salesforce/wikitext:wikitext-2-raw-v1
fisher_samples: 100
fisher_refresh_steps: 1 # The paper gives no lambda, so ewc_lambda keeps its default.
replay_mask_rate: 0.15

train_embeddings: true
learning_rate: 1e-5
head_learning_rate: 1e-5
adam_beta2: 0.999
weight_decay: 0.01
warmup_steps: 0.2
per_device_train_batch_size: 32
num_train_epochs: 50
