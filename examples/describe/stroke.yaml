# The International Stroke Trial's table by aspirin arm, and its survival to six months.
dataset:
  name: stroke
  target: TD
  event: DIED
  horizons: 180
  exposure: RXASP
  bounds: {AGE: [16, 100], RSBP: [70, 300], RDELAY: [0, 48], TD: [0, 400]}
  categories:
    RCONSC: [F, D, U]
    SEX: [F, M]
    STYPE: [TACS, PACS, LACS, POCS, OTH]
    RXASP: ['Y', 'N']
    RXHEP: ['N', L, M]
    RSLEEP: ['Y', 'N']
    RATRIAL: ['Y', 'N']
    RCT: ['Y', 'N']
    RVISINF: ['Y', 'N']
    RHEP24: ['Y', 'N']
    RASP3: ['Y', 'N']
    RDEF1: ['Y', 'N', C]
    RDEF2: ['Y', 'N', C]
    RDEF3: ['Y', 'N', C]
    RDEF4: ['Y', 'N', C]
    RDEF5: ['Y', 'N', C]
    RDEF6: ['Y', 'N', C]
    RDEF7: ['Y', 'N', C]
    RDEF8: ['Y', 'N', C]
epsilon: 0.5
trust: secure_sum
