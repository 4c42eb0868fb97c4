#pragma once

#include "planner/io/configs/family.h"
#include "planner/io/graphs/model_step.h"

namespace dtplan::io {

/// A Hugging Face config under its overrides, as a family reads it. A key is asked for by the name that the
/// family's formulas use, and found under any of its spellings.
class ConfigKeys {
 public:
  /// `family` must outlive this.
  ConfigKeys(Json document, const ModelStep& step, const Family& family);
  ConfigKeys(const ConfigKeys&) = delete;
  ConfigKeys& operator=(const ConfigKeys&) = delete;

  const Family& family() const { return family_; }

  /// Nothing if it is left out or null.
  std::optional<Field> given(const std::string& key);
  /// That, or else the family's default.
  std::optional<Field> find(const std::string& key);
  [[noreturn]] void fail_as_missing(const std::string& key) const;
  /// Under this very name, and whatever the overrides say.
  std::optional<Field> in_file(const std::string& name) const { return Field(file_).find(name); }
  bool is_overridden(const std::string& key) const;

  /// The file's keys that the family does not know and no override replaces.
  std::vector<std::pair<std::string, Field>> unknown() const;
  /// Throws if an override names a key that nothing asked for, and so would change nothing. One may
  /// set any key of the file to null.
  void check_overrides_were_read() const;

 private:
  /// The names that `key` has in a file.
  std::vector<std::string> spellings_of(const std::string& key) const;
  /// The key that `name` is a spelling of, or else `name`.
  std::string key_of(const std::string& name) const;

  const Family& family_;
  Json file_;
  Json defaults_;                    ///< The family's, under a key that tells errors whose they are.
  Json overrides_ = Json::object();  ///< By the names that the user wrote.
  std::set<std::string> asked_;
};

/// The settings of a family, evaluated for one config. Each reader checks the value's type and range, and
/// blames the config's key where the value is one.
class Settings {
 public:
  explicit Settings(ConfigKeys& keys) : keys_(keys) {}

  ConfigKeys& keys() { return keys_; }
  /// Sets the `layer` of the formulas, which is 0 until then.
  void go_to_layer(int layer) { layer_ = layer; }
  Term evaluate(const Expression& expression);
  Term evaluate(const std::string& name) { return evaluate(keys_.family().settings.at(name)); }

  /// Nothing if it is null.
  std::optional<Field> find(const std::string& name);
  Field operator[](const std::string& name);

  /// A layer's size may be a list, with one for each layer.
  int64_t size(const std::string& name) { return size_of_layer((*this)[name]); }
  /// 0 if it is null or 0.
  int64_t optional_size(const std::string& name);
  /// False if it is null.
  bool flag(const std::string& name);
  double real(const std::string& name) { return (*this)[name].real(); }
  double positive(const std::string& name) { return positive_in((*this)[name]); }
  /// 0 if it is null or 0.
  double optional_positive(const std::string& name);
  /// From 0 to below 1.
  double rate(const std::string& name);
  /// Its index among `options`.
  int choice(const std::string& name, const std::vector<std::string>& options);

  static double positive_in(const Field& field);

 private:
  int64_t size_of_layer(const Field& field) const;

  ConfigKeys& keys_;
  std::optional<int> layer_;
  int depth_ = 0;  ///< Of the formulas that are being evaluated.
  /// What a Field for a computed value points into, by setting. Reading the setting again replaces it.
  std::map<std::string, Json> computed_;
};

}  // namespace dtplan::io
