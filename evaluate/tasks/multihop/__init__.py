"""Questions over several documents, read by an ETC encoder: WikiHop and HotpotQA."""
