"""The allocators for working memory and output arrays, and the policy that releases their idle memory."""
