"""The attacks: one budget of steps, spent across objectives, surrogates and restarts."""

from alma.search.attacker import Attacker, Found
from alma.search.batches import Batches
from alma.search.campaign import Attacked, Campaign
from alma.search.settings import Settings

__all__ = ["Attacked", "Attacker", "Batches", "Campaign", "Found", "Settings"]
