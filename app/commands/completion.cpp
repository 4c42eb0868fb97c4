#include <fmt/core.h>

#include "app/commands/commands.h"
#include "app/output/terminal.h"
#include "planner/base/text.h"
#include "planner/cost/cluster.h"

namespace dtplan::app {
namespace {

/// A flag, or with no names a command's positional arguments.
struct Completion {
  std::vector<std::string> names;
  std::string help;
  bool takes_value, takes_file;
  std::string words;  ///< The values that it knows, with blanks between.
};

Completion completion_of(const CLI::Option& option) {
  const std::string type = option.get_type_name();
  Completion result{{}, option.get_description(), option.get_items_expected_max() > 0, false, ""};
  for (const std::string& name : option.get_snames()) result.names.push_back("-" + name);
  for (const std::string& name : option.get_lnames()) result.names.push_back("--" + name);
  // CLI11 shows a set of choices as "NAME:{a,b}", and this program shows a few as "auto|none|N".
  const size_t brace = type.find('{');
  const std::string choices =
      brace == std::string::npos ? type : type.substr(brace + 1, type.find('}') - brace - 1);
  std::vector<std::string> words;
  for (const std::string_view word : split(choices, brace == std::string::npos ? '|' : ',')) {
    if (word == lowercase(word)) words.emplace_back(word.substr(0, word.find("->")));
  }
  if (option.get_name() == "--cluster") {
    for (const Cluster& preset : cluster_presets()) words.push_back(preset.name);
  }
  result.words = join(words, " ");
  result.takes_file = option.get_positional() ? words.empty()
                                              : type.find("FILE") != std::string::npos || type == "GRAPH" ||
                                                    type == "PLAN" || type == "FOLDER" || type == "DIR";
  return result;
}

/// With the program's own flags that a subcommand takes too.
std::vector<Completion> completions_of(const CLI::App& command) {
  std::vector<Completion> all;
  for (const CLI::Option* option : command.get_options()) {
    if (!option->get_group().empty()) all.push_back(completion_of(*option));
  }
  if (command.get_parent() != nullptr)
    all.push_back(completion_of(*command.get_parent()->get_option("--verbose")));
  return all;
}

std::vector<const CLI::App*> subcommands_of(const CLI::App& app) { return app.get_subcommands({}); }

std::string escaped(std::string_view text, std::string_view special) {
  std::string result;
  for (const char letter : text) {
    if (special.find(letter) != std::string_view::npos) result += '\\';
    result += letter;
  }
  return result;
}

std::string bash_script(const CLI::App& app) {
  std::string cases;
  const auto add = [&](const CLI::App& command, const std::string& name, Completion arguments) {
    std::vector<std::string> flags;
    for (const Completion& own : completions_of(command)) {
      flags.insert(flags.end(), own.names.begin(), own.names.end());
      if (own.names.empty()) arguments = own;
      if (own.names.empty() || !own.takes_value) continue;
      cases += fmt::format("    {0}:{1}) words='{2}' files={3:d} ;;\n", name,
                           join(own.names, "|" + name + ":"), own.words, own.takes_file);
    }
    cases += fmt::format("    {}:*) words='{}' files={:d} flags='{}' ;;\n", name, arguments.words,
                         arguments.takes_file, join(flags, " "));
  };
  std::vector<std::string> names;
  for (const CLI::App* command : subcommands_of(app))
    add(*command, names.emplace_back(command->get_name()), {});
  add(app, "", {{}, "", true, false, join(names, " ")});
  return R"sh(_dtplan() {
  local word command= words= flags= files=0 typed=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD-1]}
  for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    [[ $word == -* ]] || { command=$word; break; }
  done
  [[ $previous != = ]] || previous=${COMP_WORDS[COMP_CWORD-2]}
  [[ $typed != = ]] || typed=
  case $command:$previous in
)sh" + cases +
         R"sh(  esac
  [[ $typed != -* ]] || words=$flags files=0
  COMPREPLY=($(compgen -W "$words" -- "$typed"))
  ((files)) || return 0
  compopt -o filenames 2>/dev/null
  while IFS= read -r word; do COMPREPLY+=("$word"); done < <(compgen -f -- "$typed")
}
complete -F _dtplan dtplan
)sh";
}

std::string zsh_arguments(const CLI::App& command) {
  std::string text;
  std::string positional;
  for (const Completion& own : completions_of(command)) {
    std::string action = own.words.empty() ? " " : "(" + own.words + ")";
    if (own.takes_file) action = own.words.empty() ? "_files" : "{compadd " + own.words + "; _files}";
    if (own.names.empty() && positional.empty())
      positional = " \\\n      " + shell_quoted("*:argument:" + action);
    for (const std::string& name : own.names) {
      text += " \\\n      " + shell_quoted(fmt::format(
                                  "*{}{}[{}]{}", name, own.takes_value && name.size() > 2 ? "=" : "",
                                  escaped(own.help, "[]:\\"), own.takes_value ? ":value:" + action : ""));
    }
  }
  return text + positional;
}

std::string zsh_script(const CLI::App& app) {
  std::string names;
  std::string cases;
  for (const CLI::App* command : subcommands_of(app)) {
    names += "\n    " + shell_quoted(command->get_name() + ":" + command->get_description());
    cases += fmt::format("    {}) _arguments{} ;;\n", command->get_name(), zsh_arguments(*command));
  }
  return fmt::format(R"(#compdef dtplan
_dtplan() {{
  local context state state_descr line
  local -A opt_args
  local -a subcommands=({})
  _arguments{} '1:command:->command' '*::argument:->argument' && return
  [[ $state == argument ]] || {{ _describe command subcommands; return }}
  case $words[1] in
{}  esac
}}
if [[ $funcstack[1] == _dtplan ]]; then _dtplan "$@"; else compdef _dtplan dtplan; fi
)",
                     names, zsh_arguments(app), cases);
}

std::string fish_script(const CLI::App& app) {
  std::string text = "complete -c dtplan -f\n";
  const auto add = [&](const CLI::App& command, const std::string& condition) {
    for (const Completion& own : completions_of(command)) {
      text += fmt::format("complete -c dtplan -n '{}'", condition);
      for (const std::string& name : own.names)
        text += name.starts_with("--") ? " -l " + name.substr(2) : " -s " + name.substr(1);
      if (own.takes_value && !own.names.empty()) text += own.takes_file ? " -r" : " -x";
      if (own.takes_file) text += " -F";
      if (!own.words.empty()) text += fmt::format(" -a '{}'", own.words);
      text += fmt::format(" -d '{}'\n", escaped(own.help, "'\\"));
    }
  };
  add(app, "__fish_use_subcommand");
  for (const CLI::App* command : subcommands_of(app)) {
    text += fmt::format("complete -c dtplan -n __fish_use_subcommand -a {} -d '{}'\n", command->get_name(),
                        escaped(command->get_description(), "'\\"));
    add(*command, "__fish_seen_subcommand_from " + command->get_name());
  }
  return text;
}

}  // namespace

void add_completion_command(CLI::App& app) {
  const auto shell = std::make_shared<std::string>();
  CLI::App& command =
      *app.add_subcommand("completion", "Prints a script that completes dtplan's commands in a shell");
  command.alias("completions");
  command.add_option("SHELL", *shell, "The shell to write it for")
      ->required()
      ->check(CLI::IsMember({"bash", "zsh", "fish"}));
  command.footer(
      "Examples:\n  source <(dtplan completion bash)\n  source <(dtplan completion zsh)\n"
      "  dtplan completion fish > ~/.config/fish/completions/dtplan.fish");
  command.callback([shell, &app] {
    print(*shell == "bash" ? bash_script(app) : *shell == "zsh" ? zsh_script(app) : fish_script(app));
  });
}

}  // namespace dtplan::app
