"""The run layer: a predictor, shards of a corpus, and the executors that label them. Start reading at `run.py`."""
