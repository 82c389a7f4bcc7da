"""The study behind docs/replication.md: when does ALMA beat the attacks that it is set against?"""
