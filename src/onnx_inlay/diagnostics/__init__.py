"""`inlay doctor` and `inlay demo`, which try the product on models of their own."""
