"""What the attacker wants: a file for each goal. `alma.goals` lists the public ones."""
