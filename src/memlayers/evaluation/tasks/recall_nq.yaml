include: _recall_yaml
task: recall_nq
dataset_path: hazyresearch/based_nq_2048
