"""What follows an outcome: its cause, the ledger, the retry and the clean-up."""
