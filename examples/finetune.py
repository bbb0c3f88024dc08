"""Fine-tuning with transformers' Trainer: python finetune.py [MODEL_FOLDER]

With no folder it starts from a tiny new model that reads bytes.
"""

import sys

from transformers import AutoTokenizer, ByT5Tokenizer, Trainer, TrainingArguments, set_seed
from transformers import DataCollatorForLanguageModeling as Collator

from memlayers import MemoryConfig, MemoryForCausalLM

set_seed(0)
if len(sys.argv) > 1:
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
    model = MemoryForCausalLM.from_pretrained(sys.argv[1])
else:
    tokenizer = ByT5Tokenizer()
    config = MemoryConfig.from_preset("bayesian", "tiny", vocab_size=len(tokenizer))
    model = MemoryForCausalLM(config)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

examples = [tokenizer(f"{n} and one more is {n + 1}.") for n in range(200)]
trainer = Trainer(
    model,
    TrainingArguments("runs/finetune", max_steps=40, learning_rate=3e-3, save_strategy="no"),
    data_collator=Collator(tokenizer, mlm=False),
    train_dataset=[example for n, example in enumerate(examples) if n % 10],
    eval_dataset=examples[::10],
    processing_class=tokenizer,
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
trainer.save_model()
print(f"held-out loss: {before:.2f} before, {after:.2f} after; saved in runs/finetune")
