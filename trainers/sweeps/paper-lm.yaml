# The SET paper's grid: three architectures and 100 seeds, on a treebank that you provide.
# For its larger models: size=paper-252m.
command: train-lm
variables:
  size: paper-12m
  trees: ptb
  parser: runs/parser # a span parser trained on the same treebank, for proposals
  suites: syntaxgym
  blimp: blimp

recipe: ../lm/$size.yaml
settings:
  train: $trees
  eval: $trees

grid:
  architecture: [set, txl-trees, txl-words]
  seed: [
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19,
    20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39,
    40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59,
    60, 61, 62, 63, 64, 65, 66, 67, 68, 69, 70, 71, 72, 73, 74, 75, 76, 77, 78, 79,
    80, 81, 82, 83, 84, 85, 86, 87, 88, 89, 90, 91, 92, 93, 94, 95, 96, 97, 98, 99,
  ]

evaluations:
  perplexity: perplexity --data $trees --proposals $parser
  syntaxgym: syntaxgym --data $suites
  blimp: blimp --data $blimp
