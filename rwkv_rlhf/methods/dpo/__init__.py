"""DPO, IPO, SimPO and ORPO."""
