"""Fork servers, which import torch once for all later workers."""
