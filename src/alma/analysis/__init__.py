"""What an audit measures beside the attack: conditioning, and checks on the verdict."""
