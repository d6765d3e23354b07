# shellcheck shell=bash
# Completes lockstep's commands, flags and their choices. All are read from --help, so they are
# those of the program that is being typed. zsh takes this file after `autoload bashcompinit &&
# bashcompinit`.

_lockstep() {
  local program=${COMP_WORDS[0]/#\~/$HOME} word=${COMP_WORDS[COMP_CWORD]}
  local flag=${COMP_WORDS[COMP_CWORD - 1]} help candidates
  if ((COMP_CWORD == 1)); then
    candidates="--help --version $("$program" --help | sed -nE 's/^  ([a-z]+)  .*/\1/p')"
  else
    help=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null)
    # Bash makes three words of --flag=value.
    if [[ $word == = ]]; then
      word=
    elif [[ $flag == = ]]; then
      flag=${COMP_WORDS[COMP_CWORD - 2]}
    fi
    if [[ $word == -* ]]; then
      candidates=$(sed -nE 's/^ {2,10}(-.,)? *(--[a-z-]+).*/\2/p' <<<"$help")
    elif [[ $flag =~ ^--[a-z-]+$ ]]; then
      candidates=$(sed -nE "s/^ +$flag ([^ ]*\|[^ ]*).*/\1/p" <<<"$help" | tr '|' '\n' |
                   grep -v '[[:upper:]]')  # Capitals stand for a value.
    fi
  fi
  # shellcheck disable=SC2207  # No candidate has a space, and zsh has no mapfile.
  COMPREPLY=($(compgen -W "${candidates:-}" -- "$word"))
}

complete -o default -F _lockstep lockstep
