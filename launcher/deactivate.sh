PATH=$(printf '%s' "$PATH" | tr ':' '\n' | grep -v '/libexec/uwt-d2$' | paste -s -d ':' -)
export PATH
