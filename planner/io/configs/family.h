#pragma once

#include <map>
#include <set>

#include "planner/io/configs/expression.h"

namespace dtplan::io {

/// How the configs of one model type describe a decoder: a dtplan.family/1 file, laid over its bases.
struct Family {
  /// What a config's key must satisfy if it is given.
  struct Check {
    Expression holds;
    std::string reason;
  };

  std::string model_type;
  /// Every key that it knows, with its value when left out.
  Json defaults = Json::object();
  /// The names that a key has in a config, where they are not just its own.
  std::map<std::string, std::vector<std::string>> spellings;
  /// The keys for which null is a value, and does not stand for the default.
  std::set<std::string> nullable;
  std::map<std::string, Check> checks;
  std::map<std::string, Expression> settings;  ///< By dotted name, such as "attention.window".
};

/// The shipped families, and a user's, which go first.
class Families {
 public:
  /// A file's heading: enough to tell whether a config is for it.
  struct Entry {
    Json document;
    std::string model_type;
    std::vector<std::string> architectures{};  ///< The first is its own, and the others compute the same.
    /// For a multimodal model: the key of its decoder's config, and that decoder's usual model type.
    std::string decoder_key{}, decoder_type{};
  };

  /// Reads and checks the user's files.
  explicit Families(const std::vector<std::string>& files);

  /// These two ignore case, and give null if there is none.
  const Entry* of_type(const std::string& model_type) const;
  const Entry* of_architecture(const std::string& architecture) const;
  std::vector<std::string> model_types() const;

  /// The base that every family has in the end.
  Family root() const;
  /// `outer` is the multimodal model around it, or null.
  Family resolve(const Entry& entry, const Entry* outer) const;

 private:
  std::vector<Entry> entries_;  ///< The shipped ones, and then the user's in order.
  int shipped_ = 0;
};

/// The files of families/, which the build puts into the program.
std::vector<std::string_view> shipped_family_texts();

}  // namespace dtplan::io
