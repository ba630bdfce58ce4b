"""Students: small models that learn a model's answers on one corpus, and the certificate of their agreement."""
