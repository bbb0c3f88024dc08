include: _recall_yaml
task: recall_drop
dataset_path: hazyresearch/based_drop
