//! The user's interactive shell in tmux, which renders the screen and answers terminal queries.

use std::thread;
use std::time::Duration;

use super::*;

const PROMPT: &str = "alice$";
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How many polls to wait for the effect of a key, before it is pressed again.
const KEY_RETRY_POLL_COUNT: usize = 12;

pub struct Terminal<'a>(&'a Workstation);

impl<'a> Terminal<'a> {
    /// Starts the shell. The tmux server ends with the test's cgroup.
    pub fn open(workstation: &'a Workstation) -> Self {
        let terminal = Self(workstation);
        terminal.run_tmux(&format!(
            "-f /dev/null new-session -d -x 160 -y 60 \"PS1='{PROMPT} ' bash --norc\""
        ));
        terminal.wait_for_text(PROMPT);
        terminal
    }

    fn run_tmux(&self, arguments: &str) -> String {
        let script = format!("tmux -S ~/tmux.sock {arguments}");
        self.0.shell(&script).assert_success().stdout
    }

    fn read_screen(&self) -> String {
        thread::sleep(POLL_INTERVAL);
        self.run_tmux("capture-pane -p -J")
    }

    /// Types `line`, waits for its echo, and presses Enter.
    pub fn enter_line(&self, line: &str) {
        self.run_tmux(&format!("send-keys -l '{}'", line.replace('\'', r"'\''")));
        self.wait_for_text(line);
        // Codex takes an Enter within 120 ms of fast typing as a pasted newline.
        std::thread::sleep(std::time::Duration::from_millis(250));
        self.run_tmux("send-keys Enter");
    }

    /// Waits for the dialog with `title`, and presses Enter until it closes. An agent ignores keys
    /// that arrive right after a dialog opens.
    pub fn confirm(&self, title: &str) {
        self.wait_for_text(title);
        wait_until(title, || {
            self.run_tmux("send-keys Enter");
            (0..KEY_RETRY_POLL_COUNT).any(|_| !self.read_screen().contains(title))
        });
    }

    /// Waits for the menu with `title`, moves its cursor to `option`, and confirms it.
    pub fn select_option(&self, title: &str, option: &str) {
        self.wait_for_text(title);
        wait_until(option, || {
            let cursor_lines = self.read_cursor_lines();
            let is_selected = cursor_lines.contains(option);
            if !is_selected {
                self.run_tmux("send-keys Down");
                // The rest of the screen can change before the key has had its effect.
                (0..KEY_RETRY_POLL_COUNT).any(|_| self.read_cursor_lines() != cursor_lines);
            }
            is_selected
        });
        self.confirm(title);
    }

    /// Returns the lines of the screen that start with a menu's cursor.
    fn read_cursor_lines(&self) -> String {
        let screen = self.read_screen();
        let lines = screen.split_inclusive('\n').map(str::trim_start);
        (lines.filter(|line| line.starts_with(['❯', '›', '>']))).collect()
    }

    /// Waits until the screen shows `expected`, and returns the screen.
    #[track_caller]
    pub fn wait_for_text(&self, expected: &str) -> String {
        wait_for(expected, || {
            Some(self.read_screen()).filter(|screen| screen.contains(expected))
        })
    }

    /// Waits until the shell has no foreground job.
    pub fn wait_for_prompt(&self) {
        wait_until("the shell's prompt", || {
            thread::sleep(POLL_INTERVAL);
            self.run_tmux("display-message -p '#{pane_current_command}'") == "bash\n"
        });
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let mut capture = self.0.shell("tmux -S ~/tmux.sock capture-pane -p -J -S -");
            eprintln!("screen:\n{}", capture.run_to_exit().stdout);
        }
    }
}
