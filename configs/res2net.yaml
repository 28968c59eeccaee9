backbone: res2net
