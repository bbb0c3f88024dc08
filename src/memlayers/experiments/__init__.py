"""Experiments: each trains or computes, and leaves figures and a plot.

Each name below is a module with the four functions of `sweep.Experiment`. Beneath them lie

    sweep.py, workers.py       run a plan, in one process or several, and resume it
    runs.py, report.py         describe runs; make tables and plots of their figures
    recall_model.py            the tiny model of the synthetic tasks, and its training
    addressed_mixer.py         its mixers, for tasks that give the addresses
    texts.py, language_model.py  the text; one language model's training and scoring
"""

EXPERIMENTS = {
    "collision": "A key survives a flood of an overlapping one; the gain floor. No training.",
    "learned-collision": "The same in trained models, under far longer floods than they saw.",
    "random-keys": "Recall of more random keys than the memory has dimensions.",
    "mqar": "Multi-query associative recall: base, update and block, with and without convolution.",
    "language": "Perplexity at matched state size, on recall hits and other tokens. Needs --text.",
    "mom": "Mixture-of-Memories against one memory, its ablations and long texts. Needs --text.",
    "tuning": "Tuned Bayesian against tuned Gated DeltaNet, by tokens and by time. Needs --text.",
    "capacity": "mom_bayesian against its parents; whether the read variance predicts errors.",
}
NEED_TEXT = ("language", "mom", "tuning")
SCALES = ("quick", "paper")


def module_of(name: str) -> str:
    return f"{__name__}.{name.replace('-', '_')}"
