"""How good labels are, and how much the wording decides. Needs no torch."""
