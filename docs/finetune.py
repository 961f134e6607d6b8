"""Fine-tune a Hugging Face language model on a text file, and export it for `from_pretrained`.

torchrun --nproc-per-node 4 docs/finetune.py book.txt tuned --shards 2
"""

import argparse
import codecs
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import detonation as dt

HELD_OUT = 8


def main() -> None:
    options = parse_options()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    is_seq2seq = AutoConfig.from_pretrained(options.model).is_encoder_decoder
    loader = AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM
    tokens = torch.tensor(tokenizer(read_text(options.text), verbose=False).input_ids)
    if len(tokens) < (needed := 2 * HELD_OUT * options.length):
        raise SystemExit(f"{options.text} has {len(tokens)} tokens, and {needed} are needed")
    rows = tokens.unfold(0, options.length, options.length)
    training, held_out = rows[:-HELD_OUT], rows[-HELD_OUT:]

    model = loader.from_pretrained(options.model)
    model, opt = dt.prepare(model, options.scheme, lr=options.lr, shards=options.shards)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)  # Each rank has its own dropout.
    with suppress(FileNotFoundError):
        dt.load(options.output / "checkpoint", model, opt)

    def loss_on(batch: Tensor) -> Tensor:
        """An encoder-decoder reads the first half of a row, and writes the second."""
        inputs, labels = batch.chunk(2, dim=1) if is_seq2seq else (batch, batch)
        return model(
            input_ids=inputs.to(opt.device), labels=labels.contiguous().to(opt.device)
        ).loss

    def report() -> None:
        with opt.consensus(), torch.no_grad():
            model.eval()
            loss = loss_on(held_out)
            model.train()
        if rank == 0:
            sent = f"{opt.traffic.payload_bytes / 1e6:.1f} MB sent"
            print(f"step {opt.steps_taken}: held-out loss {loss:.3f}, {sent}", flush=True)

    report()
    for step in range(opt.steps_taken, options.steps):
        # A function of the step and the rank, so a resumed run needs no saved position.
        generator = torch.Generator().manual_seed(step * ranks + rank)
        chosen = torch.randint(len(training), (options.batch_size,), generator=generator)
        loss_on(training[chosen]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
        if opt.steps_taken % options.save_every == 0 or opt.steps_taken == options.steps:
            dt.save(options.output / "checkpoint", model, opt)
            report()

    with opt.consensus():
        whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(model, options=whole)
        if rank == 0:
            exported = loader.from_pretrained(options.model)
            exported.load_state_dict(weights)
            exported.save_pretrained(options.output)
            tokenizer.save_pretrained(options.output)
    dist.barrier()


def read_text(file: Path) -> str:
    is_utf16 = file.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return file.read_text("utf-16" if is_utf16 else "utf-8-sig")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path, help="a folder for the model and its checkpoint")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--scheme", type=dt.parse_scheme, default="demo:topk=32")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--shards", type=int, help="default: the ranks in a node")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=2, help="rows on each rank")
    parser.add_argument("--length", type=int, default=64, help="tokens in a row")
    parser.add_argument("--save-every", type=int, default=100)
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    return options


if __name__ == "__main__":
    main()
