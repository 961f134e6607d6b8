"""Fine-tune a Hugging Face language model on a UTF-8 text, and export it for `from_pretrained`.

torchrun --nproc-per-node 4 docs/guides/finetune.py book.txt tuned --shards 2
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DefaultDataCollator, TrainingArguments

from detonation.integrations.transformers import Trainer

HELD_OUT = 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("output", type=Path, help="a folder for the model and its checkpoints")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--scheme", default="demo:topk=32")
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--shards", type=int, help="default: the ranks in a node")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=2, help="rows on each rank")
parser.add_argument("--length", type=int, default=64, help="tokens in a row")
parser.add_argument("--save-every", type=int, default=100)
options = parser.parse_args()

try:
    text = options.text.read_text("utf-8-sig")
except (OSError, UnicodeDecodeError) as error:
    parser.error(f"cannot read {options.text} as UTF-8: {error}")
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < (needed := 2 * HELD_OUT * options.length):
    parser.error(f"{options.text} has {len(tokens)} tokens, and {needed} are needed")
rows = [{"input_ids": r, "labels": r} for r in tokens.unfold(0, options.length, options.length)]

args = TrainingArguments(
    options.output,
    max_steps=options.steps,
    learning_rate=options.lr,
    lr_scheduler_type="constant",
    per_device_train_batch_size=options.batch_size,
    eval_on_start=True,
    eval_strategy="steps",
    logging_steps=options.save_every,
    save_steps=options.save_every,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
)
model = AutoModelForCausalLM.from_pretrained(options.model)
model.loss_type = "ForCausalLM"  # Or GPT-2's loss is divided by one token too many in each row.
trainer = Trainer(
    model=model,
    args=args,
    train_dataset=rows[:-HELD_OUT],
    eval_dataset=rows[-HELD_OUT:],
    data_collator=DefaultDataCollator(),  # Rows are of one length, and GPT-2 has no padding token.
    processing_class=tokenizer,
    scheme=options.scheme,
    shards=options.shards,
)
trainer.train(resume_from_checkpoint=any(options.output.glob("checkpoint-*")))
trainer.save_model()
