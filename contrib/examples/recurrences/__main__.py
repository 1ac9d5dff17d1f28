"""Train one of the models on made-up data."""

import argparse
import importlib

import tapeloom as tl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a file's name here, such as garch")
example = importlib.import_module(f"{__package__}.{parser.parse_args().model}")
trainer, data = tl.Trainer(example.build(), example.LOSS), example.data(32, 100)
before = trainer.evaluate(data)["loss"]
trainer.fit(data, max_epochs=100)
print(f"The loss went from {before:.4f} to {trainer.evaluate(data)['loss']:.4f}.")
