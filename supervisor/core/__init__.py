"""The supervisor's decisions: inputs and the time go in, instructions come out."""
