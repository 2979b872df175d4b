use std::{fs, sync::Arc};

use proptest::collection::btree_map;
use tempfile::NamedTempFile;

use super::{block_on, for_some, load, refusal, saved_forms};
use crate::{
    server::{Users, htpasswd::Table},
    upstream::Login,
};

/// `htpasswd -nbB -C 4 user secret`
const HASH: &str = "$2y$04$Pfg7rDQOUI2cHBHdHu1CROhEzk864OP/LDr1JdNkRgz7LClJnV92G";

fn open(content: impl AsRef<[u8]>) -> (Users, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    let config = load("", &[], &[("access.htpasswd", file.path().to_str().unwrap())]).unwrap();
    (Users::open(&config).unwrap().unwrap(), file)
}

fn admits(users: &Users, user: &str, password: &str) -> bool {
    let verdict = block_on(users.check(Some(&Arc::new(Login::password(user, password)))));
    verdict.map_err(|problem| assert_eq!(problem.status, 401)).is_ok()
}

#[test]
fn a_file_from_htpasswd_works_however_it_was_saved() {
    for bytes in saved_forms(&format!("# nodes\n\n  user:{HASH} \nother:{HASH}:a comment")) {
        let (users, _file) = open(bytes);
        assert!(admits(&users, "user", "secret") && admits(&users, "other", "secret"));
    }
}

#[test]
fn exactly_the_listed_pairs_are_admitted() {
    let hashes = ["one", "twö:"].map(|password| (password, bcrypt::hash(password, 4).unwrap()));
    for_some(8, btree_map("a|A|ab", 0..2usize, 0..3), |listed| {
        let lines = listed.iter().map(|(user, &at)| format!("{user}:{}\n", hashes[at].1));
        let (users, _file) = open(lines.collect::<String>());
        // The second round is answered from remembered verdicts.
        for user in ["a", "A", "ab"].repeat(2) {
            for (at, (password, _)) in hashes.iter().enumerate() {
                assert_eq!(admits(&users, user, password), listed.get(user) == Some(&at), "{user}:{password}");
            }
        }
    });
}

#[test]
fn a_bad_edit_keeps_the_users_and_a_good_one_voids_old_verdicts() {
    let (users, file) = open(format!("user:{HASH}"));
    for (content, expected) in [("half a line".to_owned(), [true, false]), (format!("other:{HASH}"), [false, true])] {
        fs::write(&file, content).unwrap();
        users.refresh();
        assert_eq!(["user", "other"].map(|user| admits(&users, user, "secret")), expected);
    }
}

#[test]
fn a_line_without_a_bcrypt_hash_is_named_but_not_quoted() {
    let wide = format!("user:{}é", &HASH[..58]);
    for line in ["hunter2", "user:hunter2", "user:$apr1$hunter2$a", "user:{SHA}hunter2", "user:", &wide] {
        let message = refusal(Table::parse(&format!("# nodes\nfirst:{HASH}\n{line}\n")));
        assert!(message.starts_with("line 3 ") && !message.contains("hunter2"), "{message}");
    }
}
