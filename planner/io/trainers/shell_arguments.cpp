#include "planner/io/trainers/shell_arguments.h"

#include <algorithm>
#include <cctype>
#include <utility>

namespace dtplan::io {
namespace {

bool is_name_letter(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

class ShellReader {
 public:
  explicit ShellReader(std::string_view text, int line = 1) : text_(text), line_(line) {}

  void read(LaunchSettings& settings, std::map<std::string, std::string>& variables) {
    std::string flag;
    std::vector<std::string> values;
    int flag_line = 0;
    const auto end_flag = [&] {
      if (!flag.empty()) settings.add(std::exchange(flag, ""), values, flag_line);
      values.clear();
    };
    while (at_ < text_.size()) {
      if (skip_space()) end_flag();
      const int line = line_;
      const std::string word = next_word(variables);
      const size_t equals = word.find('=');
      const std::string name = word.substr(0, equals),
                        value = equals == std::string::npos ? "" : word.substr(equals + 1);
      if (word.starts_with("--")) {
        end_flag();
        flag = name;
        flag_line = line;
        std::ranges::replace(flag, '_', '-');
        if (equals != std::string::npos) values = {value};
      } else if (flag.empty() && equals != std::string::npos) {
        // A text of flags is read as if it stood here.
        if (value.find("--") != std::string::npos && !is_nested_) {
          ShellReader inner(value, line);
          inner.is_nested_ = true;
          inner.read(settings, variables);
        } else if (const auto [known, is_new] = variables.emplace(name, value); known->second != value) {
          known->second = "$" + name;
        }
      } else if (word.ends_with(".py") || (word.starts_with("${") && word.ends_with("]}"))) {
        end_flag();  // The program, or a list of further flags.
      } else if (!word.empty()) {
        values.push_back(word);
      }
    }
    end_flag();
  }

 private:
  char peek(size_t ahead = 0) const { return at_ + ahead < text_.size() ? text_[at_ + ahead] : '\n'; }
  char take() {
    line_ += peek() == '\n' ? 1 : 0;
    return at_ < text_.size() ? text_[at_++] : '\n';
  }
  static bool ends_word(char letter) {
    return std::string_view(" \t\r\n;|&<>()").find(letter) != std::string_view::npos;
  }

  /// Returns whether a command or a list ended there.
  bool skip_space() {
    bool has_ended = false;
    while (at_ < text_.size()) {
      if (peek() == '#') {
        while (peek() != '\n') take();
      } else if (peek() == '\\' && ends_word(peek(1))) {
        while (take() != '\n' && ends_word(peek())) {
        }
      } else if (ends_word(peek())) {
        has_ended = std::string_view(" \t\r").find(take()) == std::string_view::npos || has_ended;
      } else {
        break;
      }
    }
    return has_ended;
  }

  /// After its $.
  std::string expansion(const std::map<std::string, std::string>& variables) {
    std::string inside;
    const char open = peek(), close = open == '{' ? '}' : ')';
    if (open != '{' && open != '(') {
      while (is_name_letter(peek())) inside += take();
      return variables.contains(inside) ? variables.at(inside) : "$" + inside;
    }
    for (int depth = 0; at_ < text_.size() && (inside.empty() || depth > 0);) {
      depth += peek() == open ? 1 : peek() == close ? -1 : 0;
      inside += take();
    }
    const std::string body = inside.substr(1, inside.size() - 2), name = body.substr(0, body.find(":-"));
    if (open == '{' && variables.contains(name)) return variables.at(name);
    std::string otherwise = body.substr(std::min(body.size(), name.size() + 2));
    std::erase(otherwise, '"');
    return open == '{' && name != body ? otherwise : "$" + inside;
  }

  std::string next_word(const std::map<std::string, std::string>& variables) {
    std::string word;
    const int line = line_;
    char quote = 0;
    while (at_ < text_.size() &&
           (quote != 0 || !(ends_word(peek()) || (peek() == '\\' && ends_word(peek(1)) && !is_escape())))) {
      const char letter = take();
      if (letter == quote || (quote == 0 && (letter == '"' || letter == '\''))) {
        quote = quote == 0 ? letter : '\0';
      } else if (letter == '$' && quote != '\'') {
        word += expansion(variables);
      } else if (letter == '\\' && quote == 0) {
        word += take();
      } else {
        word += letter;
      }
      if (word.size() > kLongestWord)
        throw InputError("line {}: a word has over {} letters", line, kLongestWord);
    }
    if (quote != 0) throw InputError("line {}: a quote is never closed", line);
    return word;
  }
  /// Whether the backslash here makes a letter of the next one, and does not join lines.
  bool is_escape() const { return std::isspace(static_cast<unsigned char>(peek(1))) == 0; }

  /// Variables that name each other could otherwise double a word with each line.
  static constexpr size_t kLongestWord = 1 << 20;

  std::string_view text_;
  size_t at_ = 0;
  int line_;
  bool is_nested_ = false;
};

}  // namespace

LaunchSettings parse_shell_arguments(const std::string& text) {
  LaunchSettings settings;
  std::map<std::string, std::string> variables;
  ShellReader(text).read(settings, variables);
  return settings;
}

}  // namespace dtplan::io
