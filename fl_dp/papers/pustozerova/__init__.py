"""Pustozerova et al. 2023, doi:10.1109/TrustCom60117.2023.00167."""
