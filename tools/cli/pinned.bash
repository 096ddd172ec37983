# SPDX-License-Identifier: MIT
# Bash completion for pinned(1).
# shellcheck shell=bash

_pinned_words() {
	mapfile -t COMPREPLY < <(compgen -W "$1" -- "$2")
}

_pinned_files() {
	compopt -o filenames 2>/dev/null
	mapfile -t COMPREPLY < <(compgen -f -- "$1")
}

_pinned_commands() {
	compopt -o filenames 2>/dev/null
	mapfile -t COMPREPLY < <(compgen -c -f -- "$1")
}

_pinned() {
	local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
	local command='' options='' i

	COMPREPLY=()
	# Bash splits --option=value into three words.
	if [[ $word == = ]]; then
		word=''
	elif [[ $previous == = ]]; then
		previous=${COMP_WORDS[COMP_CWORD - 2]}
	fi
	for ((i = 1; i < COMP_CWORD; i++)); do
		if [[ -z $command && ${COMP_WORDS[i]} != -* && ${COMP_WORDS[i]} != help ]]; then
			command=${COMP_WORDS[i]}
		fi
	done

	case $command in
	'') options='--version' ;;
	run) options='--torch --report' ;;
	bench) options='--size --repeat --trace --dir --device --no-torch --svg' ;;
	replay) options='--device --host --repeat --svg' ;;
	load) options='--device --host --cold --direct --buffered --no-uring' ;;
	region) options='--record --mode --node --interleave --scope' ;;
	status) options='--prometheus' ;;
	reserve) options='--node' ;;
	esac

	case $previous:$command:$word in
	--device:* | --mode:* | --node:* | --record:* | --repeat:* | --scope:* | --size:*) ;;
	--dir:* | --svg:* | --trace:*) _pinned_files "$word" ;;
	*:run:-*) _pinned_words "$options --help" "$word" ;;
	*:*:-*) _pinned_words "$options --json --help" "$word" ;;
	region:region:*) _pinned_words 'list create remove' "$word" ;;
	*:bench:*) _pinned_words 'cold host device scale copy trace grow live ranks load' "$word" ;;
	*::*) _pinned_words 'run doctor bench replay load region status reserve' "$word" ;;
	*:run:*) _pinned_commands "$word" ;;
	*:replay:* | *:load:*) _pinned_files "$word" ;;
	esac
}

complete -F _pinned pinned
