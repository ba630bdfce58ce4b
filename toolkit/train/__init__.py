"""Few-shot training and prompt search. Most modules here import torch, so `api` imports them only when needed."""
