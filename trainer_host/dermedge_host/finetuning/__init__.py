"""Fine-tuning trunks with torch. Only the trunks are kept: heads are fitted afterwards, as for frozen ones."""
