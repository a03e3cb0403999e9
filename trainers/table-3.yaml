# Table 3 of Iwamoto et al. (2023) in 300 steps, with its four label sets trained together.
# A row is this recipe with its own --retention and --optim.
task: [deprel, phrase, main_sub, coord]
paper_filter: true
max_steps: 300
