include: _recall_yaml
task: recall_triviaqa
dataset_path: hazyresearch/based_triviaqa
