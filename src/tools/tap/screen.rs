//! `top`: a live screen, or with no terminal, one summary.

use std::error::Error;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Block, Padding, Paragraph};
use ratatui::{DefaultTerminal, Frame};

use super::TapSettings;
use super::feed::{Feed, FeedError};
use super::summary::{Aggregator, Summary};
use super::tables::{Table, tables};
use crate::config::Output;

const WINDOW: Duration = Duration::from_secs(10);
const SUMMARY_DURATION: Duration = Duration::from_secs(5);
const REFRESH_INTERVAL: Duration = Duration::from_millis(250);

struct Top<'a> {
    settings: &'a TapSettings,
    feed: Feed,
    aggregator: Aggregator,
    started: Instant,
}

pub fn top(settings: &TapSettings) -> Result<(), Box<dyn Error>> {
    let feed = Feed::open(&settings.state_dir, &settings.request(true))?;
    let mut top = Top { settings, feed, aggregator: Aggregator::default(), started: Instant::now() };
    if settings.output == Output::Text && io::stdout().is_terminal() && io::stdin().is_terminal() {
        let shown = top.show(&mut ratatui::try_init()?);
        ratatui::restore();
        return shown;
    }
    let summary = top.listen(settings.duration.unwrap_or(SUMMARY_DURATION), Duration::MAX)?;
    let text = match settings.output {
        Output::Text => tables(&summary).map(|table| table.to_string()).join("\n"),
        Output::Json => serde_json::to_string_pretty(&summary)? + "\n",
    };
    _ = io::stdout().write_all(text.as_bytes());
    Ok(())
}

impl Top<'_> {
    fn listen(&mut self, duration: Duration, window: Duration) -> Result<Summary, FeedError> {
        let deadline = Instant::now() + duration;
        while let Some(message) = self.feed.next(Some(deadline))? {
            self.aggregator.add(message, self.settings, self.started.elapsed());
        }
        Ok(self.aggregator.summary(self.started.elapsed(), window))
    }

    fn show(&mut self, terminal: &mut DefaultTerminal) -> Result<(), Box<dyn Error>> {
        while self.settings.duration.is_none_or(|duration| self.started.elapsed() < duration) {
            let summary = self.listen(REFRESH_INTERVAL, WINDOW)?;
            terminal.draw(|frame| draw(frame, &tables(&summary)))?;
            while event::poll(Duration::ZERO)? {
                let key = event::read()?.as_key_press_event().map(|key| (key.code, key.modifiers));
                if let Some((KeyCode::Char('q') | KeyCode::Esc, _) | (KeyCode::Char('c'), KeyModifiers::CONTROL)) = key
                {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

fn draw(frame: &mut Frame<'_>, tables: &[Table; 3]) {
    let [calls, open, footer] =
        Layout::vertical([Constraint::Fill(3), Constraint::Fill(2), Constraint::Length(1)]).areas(frame.area());
    let [watches, leases] = Layout::horizontal([Constraint::Fill(1); 2]).areas(open);
    for (table, area) in tables.iter().zip([calls, watches, leases]) {
        let styled = table.lines().enumerate().map(|(number, text)| match number.checked_sub(1) {
            None => Line::from(text).bold().cyan(),
            Some(row) if table.rows[row].is_alarming => Line::from(text).light_red(),
            Some(_) => Line::from(text),
        });
        let block = Block::bordered().title(format!(" {} ", table.title).bold()).padding(Padding::horizontal(1));
        frame.render_widget(Paragraph::new(styled.take(area.height.into()).collect::<Vec<_>>()).block(block), area);
    }
    frame.render_widget(Line::from(" etcd-sidecar top: q quits").dim(), footer);
}
