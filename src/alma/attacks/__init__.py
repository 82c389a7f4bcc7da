"""The attacks: one budget of steps, spent across objectives, surrogates and restarts."""

from alma.attacks.attacker import Attacker, Found
from alma.attacks.batches import Batches
from alma.attacks.campaign import Attacked, Campaign
from alma.attacks.settings import Settings

__all__ = ["Attacked", "Attacker", "Batches", "Campaign", "Found", "Settings"]
