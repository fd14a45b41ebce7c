# Heart disease at four hospitals. Every range and category is declared from the data's public
# description, since these sites are too small to estimate them under DP.
name: heart
epsilon: 3
trust: secure_sum
model: logistic
dataset:
  name: table
  target: disease
  positive: [1, 2, 3, 4]
  missing: {chol: [0], trestbps: [0]}
  bounds:
    age: [25, 80]
    trestbps: [80, 200]
    chol: [100, 450]
    thalach: [60, 210]
    oldpeak: [-1, 5]
  categories:
    disease: [0, 1, 2, 3, 4]
    sex: [0, 1]
    cp: [1, 2, 3, 4]
    fbs: [0, 1]
    restecg: [0, 1, 2]
    exang: [0, 1]
