"""The dashboard and the reports, all drawn from the event log."""
