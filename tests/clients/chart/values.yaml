image: web:1
replicas: 2
exposed: false
