"""Translation by a recurrent encoder-decoder with attention.

platoon-like run workers/translate.py -c controller/translate.toml -- corpus.tsv

The corpus is UTF-8 text, gzipped if its name ends in .gz, with one pair a line: a sentence, a
tab and its translation. If most lines have further columns, those are ignored.
"""

import argparse
import csv
import gzip
import random
import re
import statistics
import sys
import unicodedata
import zlib
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import platoon_like

Words = list[str]
PAD, START, END, UNKNOWN = range(4)

parser = argparse.ArgumentParser(description="Train a translation model.")
parser.add_argument("corpus", type=Path, help="tab-separated sentence pairs")
corpus = parser.parse_args().corpus

worker = platoon_like.Worker()
longest = worker.user.get("longest", 24)  # words and punctuation marks a side
width = worker.user.get("width", 128)


def stands_alone(sign: str) -> bool:
    """Punctuation, symbols, and the characters of scripts that put no spaces between words."""
    return unicodedata.category(sign)[0] in "PS" or unicodedata.east_asian_width(sign) == "W"


def table(text: str) -> list[list[str]]:
    """Quotes belong to the sentences, unless a program has put them around the fields."""
    lines = text.removesuffix("\n").split("\n")
    fields = [field for line in lines for field in line.split("\t") if field.strip()]
    wrapped = [re.fullmatch(r'"([^"]|"")*"', field) for field in fields if '"' in field]
    if all(wrapped) and (len(wrapped) == len(fields) or '""' in text):
        lines = ["\t".join(row) for row in csv.reader(lines, delimiter="\t")]
    return [line.strip().split("\t") for line in lines]


def read_pairs(path: Path) -> list[tuple[Words, Words]]:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            text = unicodedata.normalize("NFC", file.read()).lower()
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        sys.exit(f"cannot read {path} as UTF-8 text: {error}")
    pairs, skipped = [], {"blank": list[int](), "malformed": [], "too long": []}
    spacing = {ord(sign): f" {sign} " for sign in set(text) if stands_alone(sign)}
    rows = [[field.translate(spacing) for field in row] for row in table(text)]
    columns = statistics.mode([len(row) for row in rows if len(row) > 1] or [2])
    for number, row in enumerate(rows, 1):
        sides = [side.split() for side in row[:2]]
        if len(row) != columns or not all(sides):
            skipped["malformed" if any(row) else "blank"].append(number)
        elif max(map(len, sides)) > longest:
            skipped["too long"].append(number)
        else:
            pairs.append((sides[0], sides[1]))
    report = f"{len(pairs):,} pairs in {path}" + "".join(
        f"; {len(numbers):,} {kind} (first: line {numbers[0]})"
        for kind, numbers in skipped.items()
        if numbers
    )
    if len(pairs) < 20:
        sys.exit(f"{report}; at least 20 are needed, each a sentence, one tab and its translation")
    if worker.rank == 0:
        print(report)
    return pairs


class Vocabulary:
    def __init__(self, sentences: list[Words]) -> None:
        counts = Counter(word for sentence in sentences for word in sentence)
        common = counts.most_common(worker.user.get("vocabulary", 4000))
        self.words = ["<pad>", "<s>", "</s>", "<unk>", *(word for word, _ in common)]
        self._numbers = {word: number for number, word in enumerate(self.words)}

    def encode(self, sentences: list[Words]) -> Tensor:
        """(batch, time), from START to END and then PAD."""
        rows = [[START, *(self._numbers.get(w, UNKNOWN) for w in s), END] for s in sentences]
        return pad_sequence(list(map(torch.tensor, rows)), batch_first=True).to(worker.device)


class Translator(nn.Module):
    def __init__(self, source_words: int, target_words: int) -> None:
        super().__init__()
        self.source = nn.Embedding(source_words, width)
        self.target = nn.Embedding(target_words, width)
        self.encoder = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.decoder = nn.LSTM(width, 2 * width, batch_first=True)
        self.combine = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(worker.user.get("dropout", 0.3))
        self.output = nn.Linear(width, target_words)
        self.output.weight = self.target.weight
        for table in (self.source, self.target):
            nn.init.normal_(table.weight, std=width**-0.5)

    def forward(self, source: Tensor, prefix: Tensor) -> Tensor:
        """What `output` turns into the word after each of the prefix: (batch, time, width)."""
        present = source != PAD
        words = self.dropout(self.source(source) * width**0.5)
        packed = pack_padded_sequence(words, present.sum(1).cpu(), True, enforce_sorted=False)
        encoded, last = self.encoder(packed)
        memory = pad_packed_sequence(encoded, batch_first=True)[0]  # (batch, source time, 2 width)
        start = tuple(torch.cat([*state], dim=1)[None] for state in last)  # both directions
        states = self.decoder(self.dropout(self.target(prefix) * width**0.5), start)[0]
        scores = (states @ memory.mT).masked_fill(~present[:, None], -torch.inf)
        context = scores.softmax(dim=2) @ memory  # (batch, time, 2 width)
        mixed: Tensor = self.dropout(self.combine(torch.cat([states, context], dim=2)).tanh())
        return mixed


def word_losses(model: Translator, pairs: list[tuple[Words, Words]]) -> Tensor:
    source = source_vocabulary.encode([pair[0] for pair in pairs])
    target = target_vocabulary.encode([pair[1] for pair in pairs])
    wanted = target[:, 1:] != PAD
    logits = model.output(model(source, target[:, :-1])[wanted])  # (words, vocabulary)
    return cross_entropy(logits, target[:, 1:][wanted], reduction="none")


@torch.no_grad()
def validate(model: Translator) -> dict[str, Tensor]:
    losses = [word_losses(model, held_out[i : i + 100]) for i in range(0, len(held_out), 100)]
    return {"perplexity": torch.cat(losses).mean().exp()}


@torch.no_grad()
def translate(model: Translator, sentence: Words) -> Words:
    source, numbers = source_vocabulary.encode([sentence]), [START]
    while numbers[-1] != END and len(numbers) <= longest:
        prefix = torch.tensor([numbers], device=worker.device)
        numbers.append(int(model.output(model(source, prefix)[0, -1]).argmax()))
    return [target_vocabulary.words[number] for number in numbers[1:] if number != END]


# Until attach(), every worker draws the same random numbers: they agree on what is held out.
pairs = read_pairs(corpus)
random.shuffle(pairs)
split = min(len(pairs) // 10, 500)
held_out, training = pairs[:split], pairs[split:]
source_vocabulary = Vocabulary([pair[0] for pair in training])
target_vocabulary = Vocabulary([pair[1] for pair in training])

model = Translator(len(source_vocabulary.words), len(target_vocabulary.words)).to(worker.device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.004, fused=True)
worker.attach(model, optimizer, validate=validate)
batches = worker.batches(len(training), worker.user.get("batch_size", 64))

for _ in worker.epochs(worker.user.get("epochs", 30)):
    for indices in batches:
        loss = word_losses(model, [training[index] for index in indices]).mean()
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        worker.average_gradients()  # so that the mean is clipped, as under DDP
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        worker.step(loss=loss)

if worker.finish():
    model.eval()
    for sentence, reference in held_out[:5]:
        print("source:   ", *sentence)
        print("reference:", *reference)
        print("model:    ", *translate(model, sentence))
