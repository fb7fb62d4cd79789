"""Pools, translation, polyphase sampling and locally connected layers."""
