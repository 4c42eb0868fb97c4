#include "planner/io/trainers/shell_arguments.h"

#include <algorithm>
#include <cctype>
#include <regex>
#include <sstream>
#include <utility>

#include "planner/base/text.h"
#include "planner/io/configs/expression.h"

namespace dtplan::io {
namespace {

// A flag carries its line through variables as "--" kMark LINE kMark NAME. A "?" after the line says that it
// depends on a condition which cannot be told.
constexpr char kMark = '\1';
/// Variables that name each other could otherwise double a value with each line.
constexpr size_t kLongestValue = 1 << 20;

using Words = std::vector<std::string>;

bool is_name_letter(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}
bool is_one_of(std::string_view word, std::string_view list) {
  return word.find(' ') == std::string_view::npos &&
         fmt::format(" {} ", list).find(fmt::format(" {} ", word)) != std::string::npos;
}
Words words_in(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

struct Command {
  Words words;  ///< With their quotes. An array is one word.
  char joint;   ///< '&' or '|' if it follows && or ||.
};

/// Cuts a script into commands, and leaves out comments and here-documents.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  std::vector<Command> commands() {
    std::vector<Command> all(1);
    Words ends;  // Of the here-documents that follow this line.
    while (at_ < text_.size()) {
      const char letter = peek();
      if (letter == '#') {
        rest_of_line();
      } else if (letter == '<' && peek(1) == '<' && peek(2) != '<') {
        while (std::string_view("<- ").find(peek()) != std::string_view::npos) take();
        std::erase_if(ends.emplace_back(word()), [](char one) { return !is_name_letter(one); });
      } else if (std::string_view("\n;|&()").find(letter) != std::string_view::npos) {
        take();
        all.push_back({{}, peek() == letter && (letter == '&' || letter == '|') ? take() : '\0'});
        if (letter == '\n') skip_documents(std::exchange(ends, {}));
      } else if (letter == '<' || letter == '>') {
        while (std::string_view("<>& ").find(peek()) != std::string_view::npos) take();
        word();
      } else if (std::string next = word(); !next.empty()) {
        all.back().words.push_back(std::move(next));
      } else if (is_space(peek()) && peek() != '\n') {
        take();
      }
    }
    std::erase_if(all, [](const Command& command) { return command.words.empty(); });
    return all;
  }

 private:
  static bool is_space(char letter) { return std::isspace(static_cast<unsigned char>(letter)) != 0; }
  char peek(size_t ahead = 0) const { return at_ + ahead < text_.size() ? text_[at_ + ahead] : '\n'; }
  char take() {
    line_ += peek() == '\n' ? 1 : 0;
    return at_ < text_.size() ? text_[at_++] : '\n';
  }
  std::string rest_of_line() {
    std::string rest;
    while (peek() != '\n') rest += take();
    return rest;
  }
  void skip_documents(const Words& ends) {
    for (const std::string& end : ends) {
      while (at_ < text_.size() && words_in(rest_of_line()) != Words{end}) take();
    }
  }

  std::string word() {
    std::string made;
    const int line = line_;
    char quote = 0;
    int depth = 0;
    while (at_ < text_.size()) {
      const bool opens = (peek() == '(' || peek() == '{') && quote == 0 && !made.empty() &&
                         (depth > 0 || made.back() == '$' || (made.back() == '=' && peek() == '('));
      const bool is_plain = quote == 0 && depth == 0 && !opens;
      if (is_plain &&
          (is_space(peek()) || std::string_view(";|&<>()").find(peek()) != std::string_view::npos))
        break;
      const bool starts = made.empty() || is_space(made.back()) || is_one_of({&made.back(), 1}, "\" ' ( =");
      const char letter = take();
      if (letter == '\\' && is_space(peek())) {
        while (take() != '\n' && is_space(peek())) {
        }
        if (is_plain) break;
        made += ' ';
      } else if (letter == '\\') {
        if (const char escaped = take(); escaped != '"') made += escaped;
      } else if (letter == '#' && quote == 0 && depth > 0 && starts) {
        rest_of_line();
      } else if (letter == '-' && peek() == '-' && starts) {
        made += fmt::format("-{1}{0}{2}{0}", kMark, take(), line_);
      } else {
        if (letter == quote || (quote == 0 && (letter == '"' || letter == '\'' || letter == '`')))
          quote = quote == 0 ? letter : '\0';
        depth += opens ? 1 : quote == 0 && depth > 0 && (letter == ')' || letter == '}') ? -1 : 0;
        made += letter;
      }
    }
    if (quote != 0 || depth > 0) throw InputError("line {}: a quote or a bracket is never closed", line);
    return made;
  }

  std::string_view text_;
  size_t at_ = 0;
  int line_ = 1;
};

/// Follows a script's assignments, as far as they can be told without running it. What cannot keeps its $.
class Interpreter {
 public:
  explicit Interpreter(std::map<std::string, std::string> variables) : variables_(std::move(variables)) {}

  /// The commands that may run, with their variables filled in.
  std::vector<Words> run(const std::vector<Command>& commands) {
    std::vector<Words> run;
    std::optional<bool> last;
    for (auto [words, joint] : commands) {
      follow_keywords(words);
      if (words.empty()) continue;
      std::optional<bool> runs = joint == 0 ? true : last ? std::optional(*last == (joint == '&')) : last;
      if (joint == '&' && !last && words[0].find('=') == std::string::npos) runs = true;
      for (const Branch& branch : branches_) runs = both(runs, branch.is_taken);
      if (runs == false) continue;
      last = outcome(words);
      if (is_one_of(words[0], "export local readonly declare")) words.erase(words.begin());
      while (!words.empty() && assign(words[0], runs.has_value())) words.erase(words.begin());
      Words filled = words_in(expanded(join(words, " ")));
      if (!filled.empty() && !is_one_of(filled[0], "echo printf")) run.push_back(std::move(filled));
    }
    return run;
  }

 private:
  struct Branch {
    std::optional<bool> is_taken, none_was;
  };
  static std::optional<bool> both(std::optional<bool> a, std::optional<bool> b) {
    return a == false || b == false ? std::optional(false) : a && b ? a : std::nullopt;
  }

  void follow_keywords(Words& words) {
    while (!words.empty() &&
           is_one_of(words[0], "if elif else fi then do done for while until case esac { }")) {
      const std::string keyword = words[0];
      words.erase(words.begin());
      if (keyword == "if") branches_.push_back({true, true});
      if (is_one_of(keyword, "for while until case")) branches_.emplace_back();
      if (branches_.empty()) continue;
      if (is_one_of(keyword, "fi done esac")) {
        branches_.pop_back();
      } else if (is_one_of(keyword, "if elif else")) {
        const std::optional<bool> holds = keyword == "else" ? true : outcome(std::exchange(words, {}));
        Branch& branch = branches_.back();
        branch = {both(branch.none_was, holds),
                  both(branch.none_was, holds ? std::optional(!*holds) : holds)};
      }
    }
  }

  /// Of a test such as [ "$A" = 1 ].
  std::optional<bool> outcome(Words words) {
    if (words.empty() || (!is_one_of(words[0], "[ [[") && words.size() > 1)) return std::nullopt;
    for (std::string& word : words) word = expanded(word);
    if (join(words, "").find_first_of("$`") != std::string::npos) return std::nullopt;
    if (is_one_of(words[0], "true false")) return words[0] == "true";
    if (words.size() == 4 && is_one_of(words[1], "-n -z")) return words[2].empty() == (words[1] == "-z");
    if (words.size() != 5) return std::nullopt;
    if (is_one_of(words[2], "= == !=")) return (words[1] == words[3]) == (words[2] != "!=");
    const std::optional<int64_t> a = parse_integer(words[1]), b = parse_integer(words[3]);
    if (!a || !b || !is_one_of(words[2], "-eq -ne -lt -le -gt -ge")) return std::nullopt;
    return is_one_of(words[2], *a < *b ? "-ne -lt -le" : *a > *b ? "-ne -gt -ge" : "-eq -le -ge");
  }

  static std::string doubted(std::string text) {
    const std::string start = {'-', '-', kMark};
    for (size_t at = text.find(start); at != std::string::npos; at = text.find(start, at + 1))
      text.insert(text.find(kMark, at + start.size()), "?");
    return text;
  }

  bool assign(const std::string& word, bool is_certain) {
    const std::string name(word.begin(), std::ranges::find_if_not(word, is_name_letter));
    const bool adds = word.compare(name.size(), 2, "+=") == 0;
    if (name.empty() || (!adds && word[name.size()] != '=')) return false;
    std::string value = word.substr(name.size() + (adds ? 2 : 1));
    if (value.starts_with('(')) value = " " + value.substr(1, value.size() - 2);
    value = expanded(value);
    std::string& own = variables_[name];
    if (is_certain || adds) {
      own = (adds ? own : "") + (is_certain ? value : doubted(value));
    } else if (value.starts_with(own) && value.find(kMark) != std::string::npos) {
      own += doubted(value.substr(own.size()));
    } else if (own != value) {
      own = (own + value).find(kMark) == std::string::npos ? "$" + name : doubted(own + " " + value);
    }
    if (own.size() > kLongestValue) throw InputError("{} has over {} letters", name, kLongestValue);
    return true;
  }

  std::string calculated(std::string formula, int depth) {
    formula = expanded(formula, depth);
    for (size_t at = formula.find('/'); at != std::string::npos; at = formula.find('/', at + 2))
      formula.insert(at, "/");
    try {
      const Term result = Expression::parse("=" + formula).evaluate([&](const std::string& name) {
        const std::optional<int64_t> number = parse_integer(value_of(name));
        if (!number) throw InputError("{} is no number", name);
        return Term{*number};
      });
      return result.json().is_number() ? fmt::format("{:.0f}", result.json().get<double>()) : "$((...))";
    } catch (const InputError&) {
      std::erase(formula, ' ');
      return "$((" + formula + "))";
    }
  }

  std::string value_of(const std::string& name) const {
    return name == "@" || name == "*" ? "" : variables_.contains(name) ? variables_.at(name) : "$" + name;
  }

  /// `inside` is what stands between ${ and }.
  std::string braced(const std::string& inside, int depth) {
    const std::string name(inside.begin(), std::ranges::find_if_not(inside, is_name_letter));
    std::string rest = inside.substr(name.size());
    if (rest.empty() || is_one_of(rest, "[@] [*]"))
      return variables_.contains(name) ? value_of(name) : "${" + inside + "}";
    if (name.empty()) return value_of(rest);
    if (rest[0] == ':') rest.erase(0, 1);
    if (rest[0] != '-' && rest[0] != '=') return "$" + name;
    if (variables_.contains(name) && !variables_[name].empty()) return variables_[name];
    std::string otherwise = expanded(rest.substr(1), depth);
    return rest[0] == '=' ? variables_[name] = otherwise : otherwise;
  }

  /// Without quotes, too. A command in a quoted text, as for bash -c, is then read like any other.
  std::string expanded(const std::string& text, int depth = 0) {
    constexpr int kDeepest = 32;
    if (depth > kDeepest) throw InputError("its variables nest over {} deep", kDeepest);
    std::string made;
    for (size_t at = 0; at < text.size() && made.size() <= kLongestValue;) {
      const char letter = text[at++], open = text[at];
      if (letter != '$') {
        if (letter != '"' && letter != '\'') made += letter;
        continue;
      }
      const size_t begin = at;
      if (open != '{' && open != '(') {
        while (is_name_letter(text[at]) || (at == begin && (open == '@' || open == '*'))) ++at;
        made += value_of(text.substr(begin, at - begin));
        continue;
      }
      for (int inside = 0; at < text.size() && (at == begin || inside > 0); ++at)
        inside += text[at] == open ? 1 : text[at] == (open == '{' ? '}' : ')') ? -1 : 0;
      const std::string body = text.substr(begin + 1, at - begin - 2);
      made += open == '{'             ? braced(body, depth + 1)
              : body.starts_with('(') ? calculated(body, depth + 1)
                                      : "$(...)";
    }
    return made;
  }

  std::map<std::string, std::string> variables_;
  std::vector<Branch> branches_;
};

bool takes_no_value(const std::string& flag) {
  const auto matches = [&](std::string_view glob) { return glob_matches(glob, flag); };
  return std::ranges::any_of(
      split("--no-* --use-* --disable-* --*overlap* --*-fusion --untie-* --bf16 --fp16 --swiglu "
            "--sequence-parallel --group-query-attention --moe-grouped-gemm --mock-data",
            ' '),
      matches);
}

void add_flags(const Words& words, LaunchSettings& settings) {
  const auto is_program = [](const std::string& word) { return word.ends_with(".py"); };
  bool is_launchers = std::ranges::any_of(words, is_program);
  std::string flag, place;
  Words values;
  int line = 1;
  const auto end_flag = [&] {
    if (!flag.empty()) settings.add(std::exchange(flag, ""), values, line, place.ends_with('?'));
    values.clear();
  };
  for (const std::string& word : words) {
    const std::vector<std::string_view> parts = split(word, kMark);
    if (parts.size() >= 3 && parts[0] == "--") {
      end_flag();
      place = parts[1];
      line = std::stoi(place);
      const size_t equals = parts[2].find('=');
      flag = "--" + std::string(parts[2].substr(0, equals));
      if (is_launchers) std::ranges::replace(flag, '_', '-');
      if (equals != std::string::npos) values.emplace_back(parts[2].substr(equals + 1));
    } else if (is_launchers && (is_program(word) || !values.empty())) {
      end_flag();
      is_launchers = !is_program(word);
    } else if (word[0] == '$' && !is_launchers &&
               (flag.empty() || takes_no_value(flag) || word.ends_with("]}") ||
                (!values.empty() && !flag.ends_with("-path")))) {
      end_flag();
      settings.add(word, {}, line);  // It may hold any flags.
    } else {
      values.push_back(word);
    }
  }
  end_flag();
}

/// What sbatch would set, by the script's own options.
std::map<std::string, std::string> slurm_variables(const std::string& text) {
  constexpr size_t kLongestOption = 200;
  static const std::regex nodes(R"(^#SBATCH\s+(?:--nodes[= ]|-N ?)(\d+))"),
      gpus(R"(^#SBATCH\s+--(?:gpus-per-node[= ]|gres[= ]gpu:)(?:\w+:)?(\d+))");
  std::map<std::string, std::string> variables;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    line.resize(std::min(line.size(), kLongestOption));
    std::smatch found;
    if (std::regex_search(line, found, nodes))
      variables["SLURM_NNODES"] = variables["SLURM_JOB_NUM_NODES"] = found[1];
    if (std::regex_search(line, found, gpus))
      variables["SLURM_GPUS_PER_NODE"] = variables["SLURM_GPUS_ON_NODE"] = found[1];
  }
  return variables;
}

}  // namespace

LaunchSettings parse_shell_arguments(const std::string& text) {
  if (text.find(kMark) != std::string::npos) throw InputError("it is no text");
  const std::map<std::string, std::string> slurm = slurm_variables(text);
  Words list, launch;
  for (const Words& command : Interpreter(slurm).run(Scanner(text).commands())) {
    const auto is_needed = [](const std::string& word) {
      return word.find(kMark + std::string("micro-batch-size")) != std::string::npos;
    };
    if (command[0].starts_with("--")) {
      list.insert(list.end(), command.begin(), command.end());
    } else if (std::ranges::any_of(command, is_needed)) {
      if (!launch.empty() && launch != command)
        throw InputError("it launches Megatron in two ways; keep one");
      launch = command;
    }
  }
  if (launch.empty() && list.empty())
    throw InputError(
        "no command in it has --micro-batch-size, so it does not launch Megatron; for torchtitan's TOML, "
        "name "
        "it *.toml or give --target torchtitan");
  launch.insert(launch.end(), list.begin(), list.end());
  LaunchSettings settings;
  add_flags(launch, settings);
  if (slurm.size() == 4 && !settings.has("--nproc-per-node") && !settings.has("--nnodes")) {
    settings.add("--nnodes", {slurm.at("SLURM_NNODES")}, 1);
    settings.add("--nproc-per-node", {slurm.at("SLURM_GPUS_PER_NODE")}, 1);
  }
  return settings;
}

}  // namespace dtplan::io
